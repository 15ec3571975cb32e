from coordinator.server.pool_time import PoolTime

NOW, FAR_AHEAD = 1000, 9000


def in_1970():
    machine = {"uptime": 5}
    return machine, PoolTime(lambda: machine["uptime"], lambda: machine["uptime"])


def test_one_member_that_is_far_ahead_is_judged_by_its_own_word_and_no_other_is():
    _, time = in_1970()
    time.hear("wrong", FAR_AHEAD)
    assert time.now_for("a", NOW) == NOW
    time.hear("a", NOW)
    time.hear("wrong", FAR_AHEAD)
    assert [time.now_for("b", told) for told in (None, 0, NOW)] == [NOW] * 3
    assert time.now_for("wrong", FAR_AHEAD) == FAR_AHEAD


def test_members_that_are_behind_cannot_take_back_what_two_others_know():
    machine, time = in_1970()
    for node in "ab":
        time.hear(node, NOW)
    for node in "cdefg":
        time.hear(node, 0)
    machine["uptime"] += 60
    assert time.now_for("old", 1) == NOW + 60


def test_mending_one_of_two_wrong_members_is_enough():
    _, time = in_1970()
    for node in "ab":
        time.hear(node, FAR_AHEAD)
    assert (time.now_for("c", NOW), time.now_for("a", NOW)) == (FAR_AHEAD, NOW)
    time.hear("a", NOW)
    assert time.now_for("c", NOW) == NOW


def test_no_member_sets_the_machines_clock_back():
    time = PoolTime(lambda: NOW, lambda: 5)
    for node in "ab":
        time.hear(node, 1)
    assert time.now_for("a", 1) == NOW


def test_a_member_whose_certificate_has_ended_cannot_take_back_what_two_others_know():
    _, time = in_1970()
    for node, told in (("a", NOW), ("b", NOW), ("ended", NOW + 1)):
        time.hear(node, told)
    assert time.now_for("ended", 0) == NOW
