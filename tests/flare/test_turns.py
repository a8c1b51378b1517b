from concurrent.futures import ThreadPoolExecutor

from silonorm.flare.wire import Turns


def test_a_site_waits_until_another_has_had_its_turn():
    turns = Turns(at_once=2, turn_seconds=3600)
    assert [turns.begin(site, patience=0) for site in "abc"] == [True, True, False]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(turns.begin, "c", patience=300)
        turns.end("a")
        assert waiting.result(timeout=120)
    assert not turns.begin("d", patience=0)


def test_a_site_never_waits_for_its_own_earlier_turn():
    turns = Turns(at_once=1, turn_seconds=3600)
    assert turns.begin("a", patience=0)
    assert turns.begin("a", patience=0)


def test_the_turn_of_a_site_that_is_gone_lapses():
    turns = Turns(at_once=1, turn_seconds=0)
    assert turns.begin("gone", patience=0)
    assert turns.begin("b", patience=0)
