/*
 * Two threads of a client submit while the control thread stops polling that client: send_entry()
 * in client/op.c, "Polled and idle clients" in sidecar/server/control.c, and shmipc/doorbell.c.
 *
 * Clients share no flag and no doorbell, so one stands for all. A control thread that is busy with
 * others and looks at the doorbells now and then is, to this client, one that sleeps on them.
 *
 * A plain store waits in its thread's buffer for as long as it likes. A fence waits until the
 * buffer is empty. Nothing times out, so a lost wake-up is an invalid end state.
 * Each WITHOUT_ switch removes one safeguard.
 */
#define THREADS 2
#define ENTRIES 2 /* of each thread */
#define RESUMED 2 /* operations that become runnable with no entry, as when a copy ends */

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
        client_stores ! client_position; /* ipc_ring_push() */
        doorbell_wake_sidecar();
        lock = 0;
        if
        :: sidecar_position >= mine /* it waits for this entry */
        :: skip                     /* or submits the next one first */
        fi
    }
    sidecar_position >= mine
}

#define has_entry (pushed > sidecar_position)

bit is_polled = 1;

inline control_poll_client()
{
    is_polled = 1;
    sidecar_stores ! 0
}

inline try_to_idle()
{
    sidecar_stores ! 1;
#ifndef WITHOUT_SLEEPER_FENCE
    empty(sidecar_stores);
#endif
    if
#ifndef WITHOUT_LAST_LOOK
    :: has_entry -> sidecar_stores ! 0
#endif
    :: else -> is_polled = 0
    fi
}

active proctype control()
{
    byte resumed;
end:
    do
    :: is_polled ->
        if
        :: has_entry -> sidecar_position++ /* ipc_ring_pop() */
        :: else -> try_to_idle()
        fi
    :: atomic { edge -> edge = 0 } /* answer_doorbells(), which other clients cause too */
        if
        :: !is_polled ->
#ifdef WITHOUT_POLLING_AFTER_A_LATE_RING
            if
            :: has_entry -> control_poll_client()
            :: else /* the client has cleared the flag, and will not ring again */
            fi
#else
            control_poll_client()
#endif
        :: else
        fi
    :: !is_polled && resumed < RESUMED -> /* make_runnable() in sidecar/server/op.c */
        resumed++;
        if
        :: control_poll_client()
        :: resumed = RESUMED /* or none ever does */
        fi
    od
}
