/*
 * Two client threads go to sleep while the control thread answers them and a copy worker reports a
 * layer: client/wait.c, answer() and copy_progressed() in sidecar/server/op.c, and shmipc/doorbell.c.
 * With EVENT_LOOP, one of the two sleeps on kvr_fd() and not in kvr_wait().
 *
 * A plain store waits in its thread's buffer for as long as it likes. A fence waits until the
 * buffer is empty. A sleeper sets its bit by a read-modify-write, which is never buffered, so the
 * fence after it, which weaker machines need, has no part here. Nothing times out, so a lost
 * wake-up is an invalid end state. Each WITHOUT_ switch removes one safeguard.
 */
#define FUTEX 1
#define SOCKET 2
#define SLEEP_BITS 3
#ifdef WITHOUT_COUNT
#define ONE_WAKE_UP 0
#else
#define ONE_WAKE_UP 4
#endif

/* What is waited for: operations 0 and 1 to end, and a layer of a third. */
#define LAYER 2
#define satisfied(what) (what == LAYER -> layer_done : ended >> what & 1)

byte client_sleeps;
byte completed; /* the completion ring, as a bit for each operation */
bit layer_done;

byte in_futex; /* the kernel's queue, as a bit for each thread */
bit bell;      /* the socket is readable */

bit lock;
byte ended;

chan control_stores = [2] of { byte }; /* to `completed` */
chan worker_stores = [1] of { bit };   /* to `layer_done` */

active proctype memory()
{
end:
    do
    :: control_stores ? completed
    :: worker_stores ? layer_done
    od
}

/* ---- The sidecar ---- */

inline doorbell_wake_client(stores)
{
#ifndef WITHOUT_WAKER_FENCE
    empty(stores);
#endif
    word = client_sleeps;
    if
    :: word & SLEEP_BITS ->
#ifdef WITHOUT_ATOMIC_COUNT
        /* One exchange for the next count. A waker that was slow writes an old count again. */
        d_step {
            next = (word & ~SLEEP_BITS) + ONE_WAKE_UP;
            word = client_sleeps;
            client_sleeps = next;
            next = 0
        }
#else
        client_sleeps = client_sleeps & ~(word & SLEEP_BITS);
        client_sleeps = client_sleeps + ONE_WAKE_UP;
#endif
        if
        :: word & FUTEX -> in_futex = 0
        :: else
        fi;
        if
        :: word & SOCKET -> bell = 1
        :: else
        fi
    :: else
    fi;
    word = 0
}

active proctype control()
{
    byte word, next;
    if /* ipc_ring_push(), of either operation first */
    :: control_stores ! 1
    :: control_stores ! 2
    fi;
    doorbell_wake_client(control_stores);
    control_stores ! 3;
    doorbell_wake_client(control_stores)
}

active proctype worker()
{
    byte word, next;
    worker_stores ! 1;
    doorbell_wake_client(worker_stores)
}

/* ---- The client ---- */

inline take_lock()
{
    atomic { !lock -> lock = 1 }
}

/* It ends the other thread's operation too, and wakes nobody. */
inline ops_reap()
{
    ended = completed
}

inline look(what)
{
    ops_reap();
    done = satisfied(what)
}

inline doorbell_client_sleeps(how)
{
    d_step { client_sleeps = client_sleeps | how; ticket = client_sleeps }
}

inline doorbell_wait()
{
    d_step {
        in_futex = in_futex | (client_sleeps == ticket) << thread;
        ticket = 0
    }
    !(in_futex >> thread & 1)
}

inline wait_for_op(what)
{
    take_lock();
    look(what);
    if
    :: !done -> lock = 0; take_lock() /* poll_for_news() saw none in time */
    :: else
    fi;
    do
    :: done -> break
    :: else ->
        doorbell_client_sleeps(FUTEX);
#ifndef WITHOUT_LAST_LOOK
        look(what);
#endif
        if
        :: !done ->
            lock = 0;
            doorbell_wait();
            take_lock();
            look(what)
        :: else -> ticket = 0
        fi
    od;
    lock = 0
}

inline kvr_poll(what)
{
    take_lock();
    look(what);
    if
    :: !done -> /* arm_bell() */
#ifndef WITHOUT_SILENCING_FIRST
        bell = 0;
#endif
        client_sleeps = client_sleeps | SOCKET;
        look(what);
#ifdef WITHOUT_SILENCING_FIRST
        bell = 0
#endif
    :: else
    fi;
    lock = 0
}

active proctype first_thread()
{
    bit thread = 0, done;
    byte ticket;
#ifdef EVENT_LOOP
    do
    :: kvr_poll(0);
        if
        :: done -> break
        :: else -> bell == 1
        fi
    od
#else
    wait_for_op(0)
#endif
}

active proctype second_thread()
{
    bit thread = 1, done;
    byte ticket;
    wait_for_op(1);
    if
    :: wait_for_op(LAYER)
    :: skip
    fi
}
