"""The simulator keeps the promises, repeats itself, and notices faults that are planted for it."""

import os
import re
import subprocess

import pytest

from harness.sidecar import BUILD, ROOT

IS_PLAIN = BUILD.name not in ("asan", "tsan")
LIBRARIES = [
    "-lm",
    "-lsodium",
    "-lxxhash",
    "-lurcu-cds",
    "-lurcu-memb",
    "-lurcu-common",
    "-ljansson",
    "-lssl",
    "-lcrypto",
]

# The file, a line of it, what takes its place, and what the simulator must then say.
PLANTED = {
    "no generation check on retiring": (
        "sidecar/ssd/generations.c",
        "generation_equal(entry_generation(held), expected) &&",
        "",
        "promise 1 is broken",
    ),
    "no generation check after a read": (
        "sidecar/ssd/reader.c",
        "if (!generations_holds(ring->setup.generations, &spec->name, spec->generation)) {",
        "if (0) {",
        "promise 3 is broken",
    ),
    "a write over an unfinished one": (
        "sidecar/ssd/writer.c",
        "return !oldest ||",
        "return 1 ||",
        "promise 3 is broken",
    ),
    "a pin freed early": (
        "sidecar/store/ops/lease.c",
        "if (lease->owner || lease->loads)",
        "if (lease->owner)",
        "promise 3 is broken",
    ),
    "publish before fill": (
        "sidecar/store/ops/fill.c",
        "if (whole)",
        "if (copied)",
        "promise 1 is broken",
    ),
    "a lost directory removal": (
        "sidecar/store/ops/lifecycle.c",
        "block_announce(store, block);\n    } else {",
        "} else {",
        "promise 8 is broken",
    ),
    "a probe that pins": (
        "sidecar/store/ops/find.c",
        "search->verb != VERB_PROBE) {",
        "1) {",
        "safety .* a probe read, pinned or touched",
    ),
    "a prefetch that keeps its pins": (
        "sidecar/store/ops/prefetch.c",
        "search_trim(search, 0, budget)",
        "search_trim(search, request->count, budget)",
        "promise 5 .* outlived their owners",
    ),
    "a prefetch that counts as a use": (
        "sidecar/store/ops/fetch.c",
        "            if (!group->window)\n",
        "if (*entry < COMING) policy_touch(search->store->policy,"
        "&(struct policy_cursor){policy_begin_for_peer(search->store->policy, search->space)},"
        "*entry);"
        "if (!group->window)",
        "safety .* a prefetch counted as a use",
    ),
    "a RAM-only lookup that reads": (
        "sidecar/store/ops/plan.c",
        "target > in_ram && request->is_ram_only",
        "0",
        "RAM-only lookup started a read|what is in RAM waited",
    ),
    "a cancel that is ignored": (
        "sidecar/store/ops/search.c",
        "return search->request->is_cancelled ||",
        "return",
        "a cancelled search",
    ),
    "reads that go on for nobody": (
        "sidecar/store/reads/scheduler.c",
        "cancels && !is_wanted(batch)",
        "0",
        "safety .* was not cancelled",
    ),
    "a cancel of a shared read": (
        "sidecar/store/reads/scheduler.c",
        "cancels && !is_wanted(batch)",
        "cancels",
        "safety .* still wanted",
    ),
    "a disk that ignores a cancel": (
        "sidecar/ssd/reader.c",
        "job->batch && job->batch->is_cancelled",
        "0",
        "safety .* a disk started a cancelled read",
    ),
    "a save that waits past its deadline": (
        "sidecar/store/ops/save.c",
        "MIN(request->deadline_ns, clock_after(",
        "(clock_after(",
        "promise 6 .* past its deadline",
    ),
    "a peer's buffer that stays counted": (
        "sidecar/store/ops/remote_read.c",
        "share->pinned_pages -= block_pages(&store->blocks, id);",
        "",
        "safety .* count of pinned pages",
    ),
    "a failed read that stays counted": (
        "sidecar/store/reads/scheduler.c",
        "holder->pages_out -= pages;",
        "holder->pages_out -= has_arrived ? pages : 0;",
        "safety .* pages in flight",
    ),
    "no bound at a holder": (
        "sidecar/store/reads/scheduler.c",
        "holder->pages_out + wanted < depth",
        "1",
        "promise 6 .* quarter of the pool",
    ),
    "a search that keeps the turn": (
        "sidecar/store/reads/scheduler.c",
        "TAILQ_INSERT_TAIL(&turns->lanes",
        "TAILQ_INSERT_HEAD(&turns->lanes",
        "fairness .* lost its turn",
    ),
    "a tenant that keeps the turn": (
        "sidecar/store/reads/scheduler.c",
        "later ? later : turns->waiting",
        "turns->waiting",
        "fairness .* to another tenant",
    ),
    "prefetches as urgent as lookups": (
        "sidecar/store/ops/search.c",
        "verb == VERB_PREFETCH ? READ_AHEAD : READ_AWAITED",
        "READ_AWAITED",
        "fairness .* a prefetch passed a lookup",
    ),
    "a prefetch that keeps its room": (
        "sidecar/store/ops/plan.c",
        "search->verb == VERB_LOOKUP && has_prefetch(search, true)",
        "0",
        "fairness .* a large prefetch left no room",
    ),
    "a hit that takes all the room": (
        "sidecar/store/reads/budget.c",
        "LEFT_FREE_DIVISOR 4",
        "LEFT_FREE_DIVISOR 1000",
        "fairness .* a large lookup left no room",
    ),
    "no part for saves": (
        "sidecar/store/reads/budget.c",
        "SAVES_DIVISOR 8",
        "SAVES_DIVISOR 1000",
        "fairness .* kept for saves",
    ),
    "a keep that holds up an erasure": (
        "sidecar/store/ops/sweep.c",
        "keep_let_go(store, id);",
        "(void)0;",
        "a keep holds a block that has gone",
    ),
    "a keep that never expires": (
        "sidecar/store/ops/keep.c",
        "keep->expires_ns <= store->now_ns;",
        "false;",
        "promise 5 .* outlived its time",
    ),
    "a retirement that is ignored": (
        "sidecar/store/ops/instance.c",
        "space->is_retired = true;",
        "space->is_retired = false;",
        "fairness .* retired namespace",
    ),
    "a search that is not woken": (
        "sidecar/store/ops/store.c",
        " + store->reads.answered_queries",
        "",
        "progress .* does not end|promise 4 .* never ended",
    ),
    "a save that hides a block from a read": (
        "sidecar/store/ops/fetch.c",
        "    if (!query)\n        return START_FAILED;",
        "if (!query || id) return START_FAILED;",
        "progress .* not hit whole",
    ),
    "a subscriber that is not told of the SSD": (
        "sidecar/subscribe/feed.c",
        "has_marks |= take_marks(feed, &feed->ssd_marks);",
        "marks_clear(&feed->ssd_marks);",
        "subscription .* view differs",
    ),
    "children before their parents": (
        "sidecar/subscribe/plan.c",
        "ref_queue_reverse(&feed->order, from);",
        "",
        "subscription .* before its parent",
    ),
    "a batch that goes back while a chunk lands": (
        "sidecar/peer/core/fetching.c",
        "fetch->is_abandoned = true;",
        "fetch->is_abandoned = true; if (fetch->landing) fetch->landing += 9,"
        "give_back(fetching, fetch);",
        "promise 3 .* lost its pin",
    ),
    "chunks that are taken to come in order": (
        "sidecar/peer/core/fetching.c",
        "if (end > fetch->arrived_pages)",
        "if (end > (fetch->landing ? 0 : fetch->claimed_end_page))",
        "promise 1 .* wrong bytes|promise 2 .* answers nothing",
    ),
    "a lost pin that is taken as held": (
        "sidecar/peer/core/fetching.c",
        "held ? fetch->granted : 0",
        "fetch->granted",
        "promise 8 .* pin had expired",
    ),
    "a pin that ends while its pages are sent": (
        "sidecar/peer/core/serving.c",
        "if (served->sending == 0)\n",
        "served->sending += 9;",
        "promise 3 .* lost its pin",
    ),
    "an answer for a requester that has gone": (
        "sidecar/peer/core/serving.c",
        "if (serving->is_closed)\n        end(",
        "if (0) end(",
        "promise 5 .* outlived their owners",
    ),
    "an erased tag that still hits": (
        "sidecar/store/ops/stale.c",
        "return stamp->tag && store->swept_era < store->tag_era &&",
        "return 0 &&",
        "erasure .* had been erased",
    ),
    "an erased block that a peer brings back": (
        "sidecar/store/ops/stale.c",
        "is_remote && match.era &&",
        "0 &&",
        "erasure .* had been erased",
    ),
    "an erased block that a restart brings back": (
        "sidecar/ssd/sweep.c",
        "return era < file->erasures.count &&",
        "return 0 &&",
        "erasure is broken|before its erasure",
    ),
    "a save that outlasts its erasure": (
        "sidecar/store/ops/save.c",
        "if (save->era < store->erasures.count &&",
        "if (0 &&",
        "erasure is broken",
    ),
    "an expiry that a peer forgets": (
        "sidecar/peer/core/protocol.c",
        "expires ? asked_ms + (int64_t)granted->left_ms : 0",
        "0",
        "expiry .* had expired",
    ),
    "padding that keeps erased bytes": (
        "sidecar/store/ops/save.c",
        "block_zero_padding(store, id);",
        "",
        "erasure .* outlasted an overwrite",
    ),
    "an overwrite that trusts recovered records": (
        "sidecar/ssd/scrub.c",
        "hide_unsound_records(ring, stopping)",
        "0",
        "erasure .* overwrite of a ring",
    ),
    "a restored block that is not verified": (
        "sidecar/store/ops/checks.c",
        "block_set_check(&store->blocks, block, CHECK_DUE);",
        "",
        "promise 1 .* wrong bytes",
    ),
    "a smaller pool whose pages stay behind": (
        "sidecar/store/ops/rewrite.c",
        "rewriting->move(rewriting->context, place.page, (struct extent){page, place.count});",
        "",
        "promise 1 is broken",
    ),
    "a smaller ring that keeps the oldest": (
        "sidecar/ssd/packing.c",
        "ORDER(entry_written_ms(left), entry_written_ms(right))",
        "ORDER(entry_written_ms(right), entry_written_ms(left))",
        "progress .* lost in a resize",
    ),
    "a drain that is not synced": (
        "sidecar/ssd/drain.c",
        "if (!is_running(ssd->rings[i]) || ssd->rings[i]->health == HEALTH_DOWN)",
        "if (1)",
        "progress .* a drain and a power cut",
    ),
    "a drain whose receiver keeps its pins": (
        "sidecar/store/ops/intake.c",
        "        if (intake->ids[i])\n            block_unpin(store, intake->ids[i]);",
        "",
        "promise 5 .* outlived their owners",
    ),
    "a write to another share of the SSD": (
        "sidecar/ssd/tier.c",
        "return tenant ? tenant->share : COMMON_SSD_SHARE;",
        "return 0;",
        "fairness .* share of the SSD",
    ),
    "all or nothing of a large hit": (
        "sidecar/store/ops/plan.c",
        "i + (checkpoints[i] > checkpoints[i - 1])",
        "1",
        "progress .* leading part",
    ),
}


def simulate(*flags, program=BUILD / "tests/sim"):
    return subprocess.run(
        [program, *map(str, flags)], capture_output=True, text=True, timeout=100, check=False
    )


def test_the_promises_hold_and_every_kind_of_event_occurs():
    result = simulate("--seeds", 300 if IS_PLAIN else 100)
    assert result.returncode == 0, result.stdout + result.stderr
    if IS_PLAIN:  # fewer seeds may lack the rarest
        assert [line for line in result.stdout.splitlines() if line.endswith(" 0")] == []


def test_a_seed_gives_the_same_run_again():
    first, again, other = (simulate("--seed", seed, "--seeds", 5).stdout for seed in (7, 7, 8))
    assert first == again != other


@pytest.mark.skipif(not IS_PLAIN, reason="only for the plain build")
@pytest.mark.parametrize("fault", PLANTED)
@pytest.mark.long
def test_a_planted_fault_is_caught_and_its_seed_replays_it(folder, fault):
    path, line, replacement, verdict = PLANTED[fault]
    source = (ROOT / path).read_text()
    assert source.count(line) == 1
    (folder / "faulty.c").write_text(source.replace(line, replacement))
    parts = [*(BUILD / "obj/tests/sim").glob("*.o"), BUILD / "tests/libservers.a"]
    parts += [BUILD / "obj/libparts.a", *LIBRARIES, "-pthread", "-o", folder / "sim"]
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-D_GNU_SOURCE", "-I", ROOT, folder / "faulty.c", *parts], check=True)
    seed = 1
    for _ in range(30):  # in some seeds another rule is the first to break
        found = simulate("--seed", seed, "--seeds", 3000, program=folder / "sim").stdout
        if re.search(verdict, found) or "is broken" not in found:
            break
        seed = int(found.split()[-5]) + 1
    assert re.search(verdict, found)
    assert simulate(*found.split()[-6:], program=folder / "sim").stdout == found
