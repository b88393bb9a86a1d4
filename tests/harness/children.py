"""What the children of `multiprocessing` do in its tests. None of them calls `install`."""

from .kit import cudashare, fill, filled, hold, peek, torch


def slowly(value):
    """A row whose bytes are 1 now, and that value once the gate has opened."""
    x = filled(1)
    hold()
    return fill(x, value)


def late_token():
    x = filled(1)
    hold()
    return cudashare.share(fill(x, 2))


def put(queue, values):
    for value in values:
        queue.put(slowly(value))


def put_from_a_side_stream(queue, answers):
    x = filled(1)
    queue.put(x)
    answers.get()
    with torch.cuda.stream(torch.cuda.Stream()):
        hold()
        queue.put(fill(x, 2))
    answers.get()


def overwrite(x, value):
    return peek(x), peek(fill(x, value)), cudashare.stats()["leases"] > 0


def report(queue, answers):
    answers.put(peek(queue.get(timeout=30)))


def echo(x):
    return x


class Rows:
    def __len__(self):
        return 100

    def __getitem__(self, number):
        return filled(number), torch.tensor(number)
