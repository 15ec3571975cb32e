from kubewire.lens import Lens, View
from tests.support.mirrors import entry, filled


def hiding(*colours):
    return lambda _, each: None if each.labels["colour"] in colours else each


def test_a_watcher_that_lags_is_told_of_what_only_an_earlier_rule_showed_it():
    mirror = filled(10, [red := entry("a", 9, {"colour": "red"})])
    view = View(Lens(mirror, lambda: None))
    view.refocus(hiding("blue"), [red])
    mirror.apply("MODIFIED", blue := entry("a", 11, {"colour": "blue"}))
    view.refocus(hiding("blue", "red"), [blue])
    assert view.event("MODIFIED", blue, red) == ("DELETED", blue)

    mirror.apply("MODIFIED", later := entry("a", 12, {"colour": "red"}))
    assert view.event("MODIFIED", later, blue) is None
