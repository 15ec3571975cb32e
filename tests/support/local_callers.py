"""Asking a hub from other processes of its machine."""


async def ask_with_no_token(run, port, target, method="GET"):
    """The status and the body. `run` runs a command in the place from which to ask."""
    request = f"{method} {target} HTTP/1.0\\r\\n\\r\\n"
    # With -e the shell has the socket itself, and keeps it open until the answer has come.
    command = ("busybox", "nc", "127.0.0.1", port, "-e", "/bin/sh", "-c", f'printf "{request}"; cat >&2')
    head, _, body = (await run("sh", "-c", 'exec "$@" 2>&1', "sh", *command)).checked().partition("\r\n\r\n")
    return int(head.split()[1]), body


def as_user(uid):
    """Put before a command. That user can open the lab's files, but cannot look into other users' processes."""
    return ["setpriv", f"--reuid={uid}", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
