"""A simulated card: `cuda:0` in a CPU build of PyTorch, with results that arrive late.

CONTRIBUTING.md says how to use it, and what it cannot show.

    backend.cpp, cuda_only.py   The device and its operators; library.py builds and loads them
    memory.h, transfers.h       Its memory, and the copies that are in flight
    timeline.py                 When work is done
    card.py, waits.py           The counts, and who waited
    torch_cuda.py, hooks.py     `torch.cuda`, and the ties to the loop and to gradlog's kernel
    basic.py                    The same card as a device like MPS
    __main__.py, tier.py        Running a script on it, and running tests
"""

_cards = []


def install(lag, seed=0):
    """Call it before PyTorch is imported."""
    from tests.support.card.card import Card

    _cards.append(Card(lag, seed))

    from tests.support.card.hooks import connect

    connect(installed())
    return installed()


def installed():
    """The card of this process, or None."""
    return _cards[0] if _cards else None
