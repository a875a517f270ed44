"""Batches of rows whose lengths differ."""

import numpy as np

# About what one more call of a small encoder costs, in positions of padding.
CALL_COST = 16


def group_by_length(lengths):
    """Lists of indices. A group ends where padding it further would cost more than a call."""
    groups, longest = [], 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not groups or len(groups[-1]) * (lengths[index] - longest) > CALL_COST:
            groups.append([])
        groups[-1].append(index)
        longest = lengths[index]
    return groups


def stack(rows, padded):
    """Joins arrays of one row each. If `padded`, zeros fill dimension 1 to the longest."""
    if len(rows) == 1:
        return rows[0]
    if not padded:
        return np.concatenate(rows)
    longest = max(row.shape[1] for row in rows)
    batch = np.zeros((len(rows), longest, *rows[0].shape[2:]), rows[0].dtype)
    for index, row in enumerate(rows):
        batch[index, : row.shape[1]] = row[0]
    return batch


def row_of(batch, index, length):
    """One row, trimmed to `length` unless that is None."""
    return batch[index : index + 1] if length is None else batch[index : index + 1, :length]
