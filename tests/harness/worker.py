"""The child's side of `Process`: runs each message's code in one lasting namespace."""

import ast
import signal
import sys
import traceback
from multiprocessing.connection import Connection

namespace = {}


def run(code):
    body = ast.parse(code).body
    last = body.pop() if body and isinstance(body[-1], ast.Expr) else None
    exec(compile(ast.Module(body, []), "<test>", "exec"), namespace)
    return last and eval(compile(ast.Expression(last.value), "<test>", "eval"), namespace)


def answer(code, names):
    namespace.update(names)
    try:
        value = run(code)
        # A tensor stays here: pickling it would copy it, or share it torch's way.
        return True, None if hasattr(value, "__dlpack__") else value
    except (Exception, KeyboardInterrupt) as error:
        kinds = [kind.__name__ for kind in type(error).__mro__]
        return False, (kinds, str(error), traceback.format_exc())


def main():
    # A suite that runs as a background job inherits SIGINT as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    channel = Connection(int(sys.argv[1]))
    while True:
        try:
            message = channel.recv()
        except EOFError:
            return
        channel.send(answer(*message))


if __name__ == "__main__":
    main()
