/*
 * Many ports of loopback that all lead to one server, so that it can stand for as many hosts. A
 * child process passes the bytes on unread. A failure ends the program.
 */
#pragma once

#include <sys/types.h>

#include "base/net/address.h"

/* Fills in an address for each port. The caller ends the child with child_stop(). */
pid_t forwarder_start(const char *target, struct address *addresses, uint32_t count);
