/*
 * What an operator sees and does: ipcctl's commands, the health check and the HTTP pages. Other
 * folders include this header and no other of admin/.
 */
#pragma once

#include "sidecar/admin/actions.h"
#include "sidecar/admin/commands.h"
#include "sidecar/admin/health.h"
#include "sidecar/admin/parts.h"
#include "sidecar/admin/settings.h"
#include "sidecar/admin/web.h"
