from nfd_agent.cli.commands import main

__all__ = ["main"]
