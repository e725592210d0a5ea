/*
 * Operations from submission to completion: reading their arguments, stepping them through the
 * store, and sending their copies to a worker. For the control thread.
 */
#pragma once

#include "sidecar/server/control.h"

/* A bounded amount of one client's work. False if it had none. */
bool ops_take_turn(struct client *client);

/* Wakes the waiting operations if the store has changed or a deadline has come. True if any. */
bool ops_resume_waiting(struct control *control);
