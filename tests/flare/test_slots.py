from concurrent.futures import ThreadPoolExecutor

from silonorm.flare.wire import TransferSlots


def test_a_site_waits_until_another_frees_its_slot():
    slots = TransferSlots(2, seconds=3600)
    assert [slots.take(site, patience=0) for site in "abc"] == [True, True, False]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(slots.take, "c", patience=300)
        slots.free("a")
        assert waiting.result(timeout=120)
    assert not slots.take("d", patience=0)


def test_a_site_never_waits_for_its_own_earlier_slot():
    slots = TransferSlots(1, seconds=3600)
    assert slots.take("a", patience=0)
    assert slots.take("a", patience=0)


def test_the_slot_of_a_site_that_is_gone_lapses():
    slots = TransferSlots(1, seconds=0)
    assert slots.take("gone", patience=0)
    assert slots.take("b", patience=0)
