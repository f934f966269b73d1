"""Reduce a linear model's rows to a few that have the same Gram matrices.

Among rows alike in noise, the likelihood is a quadratic form in (columns, readings, response).
The triangle R of their QR decomposition has the same form, so it stands in for them, and the
cost of an evaluation no longer depends on n.
"""

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.engine import linalg
from mismeasure.laws import Response
from mismeasure.regression.dataset import Readings, Rows


def compress(rows: Rows, pattern: Array) -> Rows:
    """Arrays that ran over rows now run over (row of R, pattern)."""
    response = rows.response.lower if rows.offset is None else rows.response.lower - rows.offset
    table = jnp.vstack([rows.columns, *(each.best for each in rows.readings), response]).T
    width, members = table.shape[1], pattern & rows.used

    def triangle(member: Array) -> Array:
        # With members first, R has only as many rows as the pattern, which Gibbs relies on.
        place = jnp.where(member, jnp.cumsum(member) - 1, len(table))
        packed = jnp.zeros_like(table).at[place].set(table, mode="drop")
        return linalg.triangle(packed)

    roots = jax.lax.map(triangle, members).T
    first = jnp.argmax(pattern, axis=1)

    def shared(values: Array) -> Array:
        return jnp.broadcast_to(values, rows.used.shape)[first]

    readings = [
        Readings(best, shared(each.seen), shared(each.noise))
        for best, each in zip(roots[len(rows.columns) : -1], rows.readings, strict=True)
    ]
    return Rows(
        used=jnp.ones(len(pattern), bool),
        columns=roots[: len(rows.columns)],
        response=Response(roots[-1]),
        readings=tuple(readings),
        share=members.sum(axis=1) / width,
    )
