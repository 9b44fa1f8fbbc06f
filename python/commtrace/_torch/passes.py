"""What a server's adapter tells the recorder. None of it does anything while nothing is recording.

- `begin_pass()` comes before a forward pass, and ends every wait for work.
- `end_pass(phase, graph_mode, tokens)` marks it as a step.
- `enter_idle(what)` and `leave_idle()` go around a wait for work. They nest, and a loop may poll through them.
  An op that is issued between them, such as a broadcast of requests, is part of the wait and no hang.

They are native functions, which torch.compile cannot trace.
"""

from commtrace._native import begin_pass, end_pass, enter_idle, leave_idle

__all__ = ["begin_pass", "end_pass", "enter_idle", "leave_idle"]
