/* For a thread whose work can wait. Each call acts on the thread that makes it. */
#pragma once

/*
 * Once, at its start. Where it shares a processor with the control thread or an engine, they then
 * go first. Its niceness rises by so much.
 */
void background_give_way(int niceness);

/*
 * Between two pieces of work, so that a request need not wait for the end of its time slice.
 * Each yield gives up a whole slice, which would starve it on a host whose processors are all
 * busy. So there it seldom yields.
 */
void background_yield(void);
