/*
 * The store: which block is where, who pins it, and what goes next. README.md has its rules.
 *
 * It is a state machine that knows no file, socket, thread or clock: the caller brings events and
 * the time, and takes away lists of pages to copy. One thread calls it. Long work advances in
 * steps, each of which spends from a budget of blocks, so that the caller can take turns.
 */
#pragma once

#include "sidecar/store/blocks/blocks.h"
#include "sidecar/store/ops/ops.h"
#include "sidecar/store/policy/policy.h"
#include "sidecar/store/reads/reads.h"
