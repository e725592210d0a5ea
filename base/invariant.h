/*
 * Conditions that only a bug can break, checked in every build. A broken one ends the process
 * before its state can reach anybody as wrong bytes. Never check outside input with one: that gets
 * an error. For any thread of the programs; libkvring must not end an engine, and has none.
 */
#pragma once

/* Logs the message, and aborts. */
__attribute__((noreturn, cold)) void invariant_broken(const char *file, int line, const char *what);

/* `what` says what has gone wrong if the condition is false. */
#define INVARIANT(holds, what)                                                                     \
    (__builtin_expect(!!(holds), 1) ? (void)0 : invariant_broken(__FILE__, __LINE__, what))
