from kubewire.client.keep_alive import KeepAlive

USUAL_SECONDS, SHORTEST_SECONDS = 150, 20


def after(*ends):
    """The interval, after connections that each ended as (idle seconds, whether it had survived an idle period)."""
    made = KeepAlive(USUAL_SECONDS, SHORTEST_SECONDS)
    for lost_after, survived in ends:
        made.note_end(0, lost_after=lost_after, survived_idling=survived)
    return made


def test_only_two_idle_losses_in_a_row_shorten_the_interval():
    assert after((160, False)).seconds == USUAL_SECONDS
    assert after((160, False), (160, True)).seconds == USUAL_SECONDS
    assert after((160, False), (0, False), (160, False)).seconds == USUAL_SECONDS
    assert after((160, False), (160, False)).seconds == USUAL_SECONDS / 2


def test_it_goes_under_a_proxys_timeout_at_once_but_never_under_the_shortest():
    assert after((60, False), (60, False)).seconds == 30
    assert after(*[(25, False)] * 8).seconds == SHORTEST_SECONDS


def test_the_usual_interval_is_tried_again_after_a_day():
    made = after((60, False), (60, False))
    made.note_end(86_000, lost_after=0, survived_idling=True)
    assert made.seconds == 30
    made.note_end(87_000, lost_after=0, survived_idling=True)
    assert made.seconds == USUAL_SECONDS
