import torch


def p_value(counts, probabilities):
    """Of Pearson's test that `counts` were drawn from `probabilities`. Cells that expect under five are pooled."""
    counts, expected = torch.as_tensor(counts).double().cpu(), torch.as_tensor(probabilities).double().cpu()
    expected = expected * counts.sum()
    if counts[expected == 0].any():
        return 0.0
    rare = expected < 5
    counts, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts, expected))
    used = expected > 0
    statistic = ((counts - expected).square() / expected)[used].sum()
    return torch.special.gammaincc((used.sum().double() - 1) / 2, statistic / 2).item()
