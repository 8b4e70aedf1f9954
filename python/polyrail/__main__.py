"""The `polyrail` command: `compat` is handled here, and the rest in Rust."""

import signal
import sys

from polyrail import _native


def main() -> int:
    arguments = sys.argv[1:]
    # Python's handler would only set a flag, which nothing reads while Rust runs.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if arguments[:2] == ["help", "compat"]:
        arguments = ["compat", *arguments[2:], "--help"]
    if arguments[:1] == ["compat"]:
        from polyrail.compat import command

        return command.main(arguments[1:])
    return _native.run_command(["polyrail", *arguments], [sys.executable, "-P", "-m", "polyrail"])


if __name__ == "__main__":
    sys.exit(main())
