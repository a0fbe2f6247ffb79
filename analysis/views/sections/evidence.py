"""How every view words one thread's part in a finding."""

from __future__ import annotations

from ...findings import Evidence


def role(item: Evidence, before: Evidence | None = None) -> str:
    """Returns what the thread did, with its label unless the evidence `before` it has said that already."""
    is_news = item.label and not (before and before.label == item.label)
    return f"{item.role}, during {item.label}" if is_news else item.role
