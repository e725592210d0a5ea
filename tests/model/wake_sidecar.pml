/*
 * Two client threads submit while the control thread goes to sleep: send_entry() in client/op.c,
 * run() and wait_for_work() in sidecar/server/control.c, and shmipc/doorbell.c.
 *
 * A plain store waits in its thread's buffer for as long as it likes. A fence waits until the
 * buffer is empty. Nothing times out, so a lost wake-up is an invalid end state.
 * Each WITHOUT_ switch removes one safeguard.
 */
#define THREADS 2
#define ENTRIES 2 /* of each thread */

byte pushed; /* the cells' indices, as one count */
bit sidecar_sleeps;
bit edge; /* the eventfd was written since epoll last reported it */

bit lock;
byte client_position, sidecar_position;

chan client_stores = [THREADS] of { byte }; /* to `pushed`; the lock keeps them in order */
chan sidecar_stores = [2] of { bit };       /* to `sidecar_sleeps` */

active proctype memory()
{
end:
    do
    :: client_stores ? pushed
    :: sidecar_stores ? sidecar_sleeps
    od
}

inline doorbell_wake_sidecar()
{
#ifndef WITHOUT_WAKER_FENCE
    empty(client_stores);
#endif
    if
    :: sidecar_sleeps ->
        atomic { slept = sidecar_sleeps; sidecar_sleeps = 0 }
        if
        :: slept -> edge = 1
        :: else
        fi
    :: else
    fi
}

active [THREADS] proctype client()
{
    byte entry, mine;
    bit slept;
    for (entry : 1 .. ENTRIES) {
        atomic { !lock -> lock = 1 }
        client_position++;
        mine = client_position;
        client_stores ! client_position; /* ring_push() */
        doorbell_wake_sidecar();
        lock = 0;
        if
        :: sidecar_position >= mine /* it waits for this entry */
        :: skip                     /* or submits the next one first */
        fi
    }
    sidecar_position >= mine
}

#define has_work (pushed > sidecar_position)

active proctype control()
{
    do
    :: has_work -> sidecar_position++ /* ring_pop() */
    :: else ->                        /* polling has found nothing */
        sidecar_stores ! 1;
#ifndef WITHOUT_SLEEPER_FENCE
        empty(sidecar_stores);
#endif
        if
#ifndef WITHOUT_LAST_LOOK
        :: has_work
#endif
        :: else ->
end:        atomic { edge -> edge = 0 } /* epoll_wait() */
        fi;
        sidecar_stores ! 0
    od
}
