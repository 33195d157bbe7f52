import pytest
import torch

from decodelab.kernels import backend
from tests.models import DEVICE


@pytest.mark.parametrize("name", ["ends", "completes"])
def test_a_request_alone_gets_its_own_part_of_the_batchs_answer(kernels, name):
    torch.manual_seed(0)
    tokens, length = torch.randint(4, (4, 3, 6)), torch.randint(5, (4, 3))
    parent, token = torch.randint(3, (1, 40)).repeat(4, 1), torch.randint(-1, 4, (1, 40)).repeat(4, 1)
    if name == "ends":
        rules = torch.arange(4)[:, None], torch.tensor([5, 2, 4, 3])
    else:  # the automaton of request i has one state, and stops at the token i
        automata = torch.cat([torch.eye(4, dtype=torch.int32), torch.tensor([[0, 1]] * 4, dtype=torch.int32)], 1)
        rules = automata.flatten(), torch.tensor([[6 * i, 4, 1, 0, 0] for i in range(4)])
    whole = getattr(backend.TORCH, name)(tokens, length, *rules, parent, token)
    assert len(whole.unique(dim=0)) == 4
    for first in range(4):
        given = (one.to(DEVICE) for one in (tokens, length, *rules, parent[:1], token[:1]))
        assert torch.equal(getattr(kernels, name)(*given, first).cpu(), whole[first, None])
