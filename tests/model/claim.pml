/*
 * Three operations, each a copy or a ping, go through one slot, while the caller and the
 * connection thread cancel and a worker starts: shmipc/claim.h, client/op.c, client/connection.c
 * and sidecar/server/op.c.
 *
 * Either the client cancels a copy or the sidecar starts it. Each operation ends once, and no byte
 * of it moves after that. A ping opens no claim, so the word may be about the slot's last copy.
 * The rings publish what was stored before a push, and every other access to the word is
 * sequentially consistent, so there are no store buffers. Each WITHOUT_ switch removes one
 * safeguard.
 */
#define OPERATIONS 3

#define OPEN 1
#define STARTED 2
#define CANCELLED 3
#ifdef WITHOUT_ID
#define claim_word(op, state) (state)
#else
#define claim_word(op, state) (op << 2 | state)
#endif

mtype = { FREE, SENT, BACK, DONE, NOT_DONE };

byte claim;
chan submissions = [2] of { byte, bit };   /* id, and whether it moves bytes */
chan completions = [2] of { byte, mtype }; /* id, outcome */

/* The client's struct op. */
bit lock;
byte id;
mtype place = FREE;
bit moves_bytes, ended, owned;

/* The sidecar's. */
bit slot_busy;
chan copy_queue = [1] of { byte };
chan events = [1] of { byte, mtype };

/* What really happened, for the assertions alone. */
byte endings[OPERATIONS + 1];
bit cancelled[OPERATIONS + 1], started[OPERATIONS + 1];

inline claim_take(op, state)
{
#ifdef WITHOUT_COMPARE_EXCHANGE
    taken = (claim == claim_word(op, OPEN) || claim == claim_word(op, state));
    claim = (taken -> claim_word(op, state) : claim)
#else
    atomic {
        taken = (claim == claim_word(op, OPEN) || claim == claim_word(op, state));
        claim = (taken -> claim_word(op, state) : claim)
    }
#endif
}

/* ---- The client ---- */

inline take_lock()
{
    atomic { !lock -> lock = 1 }
}

inline end_op()
{
    if
#ifndef WITHOUT_ENDED_CHECK
    :: ended
#endif
    :: else -> atomic { ended = 1; endings[id]++; assert(endings[id] == 1) }
    fi
}

inline free_if_unused()
{
#ifdef WITHOUT_HOLDING_THE_SLOT
    place = (!owned -> FREE : place)
#else
    place = (!owned && place == BACK -> FREE : place)
#endif
}

inline ops_reap()
{
    do
    :: completions ? answered, outcome -> /* take_completion() */
        assert(place == SENT && answered == id);
        assert(!moves_bytes || (outcome == DONE) == started[id]);
        assert(!moves_bytes || (outcome == NOT_DONE) == cancelled[id]);
        end_op();
        place = BACK;
        free_if_unused();
        atomic { answered = 0; outcome = 0 }
    :: empty(completions) -> break
    od
}

inline op_cancel()
{
    if
    :: !ended && place == SENT ->
        claim_take(id, CANCELLED);
        if
        :: taken || !moves_bytes -> cancelled[id] = 1; end_op() /* op_end_early() */
        :: else
        fi;
        taken = 0
    :: else
    fi
}

inline wait_until(condition)
{
    do
    :: condition -> break
    :: else ->
        lock = 0;
        condition || len(completions) > 0;
        take_lock();
        ops_reap()
    od
}

active proctype caller()
{
    byte number, answered;
    mtype outcome;
    bit taken;
    for (number : 1 .. OPERATIONS) {
        take_lock();
        wait_until(place == FREE);
        atomic { id = number; owned = 1; ended = 0; place = SENT } /* op_begin(), send_entry() */
        if
        :: moves_bytes = 1; claim = claim_word(id, OPEN)
        :: moves_bytes = 0
        fi;
        submissions ! id, moves_bytes;
        lock = 0;

        if
        :: take_lock(); ops_reap(); op_cancel(); lock = 0 /* kvr_cancel() */
        :: skip
        fi;

        take_lock();
        if
        :: wait_until(ended) /* kvr_wait() */
        :: skip              /* kvr_forget() */
        fi;
        owned = 0; /* op_collect() */
        free_if_unused();
        lock = 0
    }
    take_lock();
    wait_until(place == FREE);
    for (number : 1 .. OPERATIONS) {
        assert(endings[number] == 1)
    }
    lock = 0
}

/* Twice, at any moments. An endless loop would hide a caller that waits for ever. */
active proctype connection_thread()
{
    byte round, answered;
    mtype outcome;
    bit taken;
    for (round : 1 .. 2) {
        take_lock();
        ops_reap();
        if
        :: op_cancel() /* a deadline, or a close */
        :: skip
        fi;
        /* It waits for a copy that the word shows as started, so there must be one. */
        assert(place != SENT || claim != claim_word(id, STARTED) || moves_bytes);
        lock = 0
    }
}

/* ---- The sidecar ---- */

inline finish()
{
    completions ! entry, outcome;
    atomic { slot_busy = 0; entry = 0; outcome = 0 }
}

active proctype control()
{
    byte entry;
    bit is_copy;
    mtype outcome;
end:
    do
    :: submissions ? entry, is_copy -> /* begin() */
        assert(!slot_busy);
        slot_busy = is_copy;
        if
        :: !is_copy -> outcome = DONE; finish()
        :: is_copy && claim == claim_word(entry, CANCELLED) -> outcome = NOT_DONE; finish()
        :: else -> copy_queue ! entry
        fi
    :: events ? entry, outcome -> finish() /* deliver_copy_end() */
    od
}

active proctype worker()
{
    byte job;
    bit taken;
end:
    do
    :: copy_queue ? job ->
        claim_take(job, STARTED); /* copy_may_start() */
        if
        :: taken ->
            started[job] = 1;
            assert(!cancelled[job] && endings[job] == 0); /* the last byte moves */
            events ! job, DONE
        :: else -> events ! job, NOT_DONE
        fi
    od
}
