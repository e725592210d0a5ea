/*
 * What other sizes of RAM and SSD would hit: the traffic, its recording, and the stores without
 * payload that replay it. README.md has the rules. Other folders include this header and no other
 * of sizing/.
 */
#pragma once

#include "sidecar/sizing/bare.h"
#include "sidecar/sizing/estimator.h"
#include "sidecar/sizing/recording.h"
#include "sidecar/sizing/tap.h"
