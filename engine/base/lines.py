"""A table on the host whose lines come and go, so that a step reads and writes whole columns."""

import numpy as np

from decodelab.kernels.sizes import power_of_two


class Lines:
    """Named arrays [capacity, ...]. Each is made when it is first put, and grows with what is put into it."""

    def __init__(self) -> None:
        self.capacity = 0
        self.columns: dict[str, np.ndarray] = {}

    def fit(self, lines: int) -> None:
        if lines > self.capacity:
            self.capacity = power_of_two(lines)
            self.columns = {name: _grown(column, 0, self.capacity) for name, column in self.columns.items()}

    def put(self, name: str, lines: np.ndarray, values: np.ndarray) -> None:
        if name not in self.columns:
            self.columns[name] = np.zeros((self.capacity, *values.shape[1:]), values.dtype)
        self.columns[name][lines] = values

    def widened(self, name: str, width: int, like: np.ndarray) -> np.ndarray:
        """The column, with a second axis of at least `width`. A new one gets its other axes and dtype from `like`."""
        if name not in self.columns:
            self.columns[name] = np.zeros((self.capacity, 0, *like.shape[2:]), like.dtype)
        if self.columns[name].shape[1] < width:
            self.columns[name] = _grown(self.columns[name], 1, power_of_two(width))
        return self.columns[name]


def _grown(array: np.ndarray, axis: int, size: int) -> np.ndarray:
    return np.pad(array, [(0, size - length if index == axis else 0) for index, length in enumerate(array.shape)])
