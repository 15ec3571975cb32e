import argparse

from release import reference
from tests.support.golden import assert_golden


def with_subcommands(parser):
    yield parser
    for action in parser._actions:
        for each in action.choices.values() if isinstance(action, argparse._SubParsersAction) else ():
            yield from with_subcommands(each)


def test_the_help_of_every_command():
    """Word by word, because each Python release wraps it differently."""
    parsers = [each for top in reference.parsers().values() for each in with_subcommands(top)]
    lines = []
    for parser in parsers:
        lines += [f"== {parser.prog}", *filter(None, [parser.description, parser.epilog])]
        for action in parser._actions:
            lines.append(f"{' '.join(action.option_strings) or action.dest} {action.metavar}: {action.help}")
    assert len(parsers) > 20
    assert_golden("help", lines)
