"""Addresses as they may be shown in a log, an error or a repr."""

import re


def hide(address: str) -> str:
    """The address or URL without its user, password and query."""
    scheme = re.match(r"(\w+://)?", address)
    start = scheme.end() if scheme else 0
    before_query, question_mark, query = address[start:].partition("?")
    if "@" in query:
        # The question mark may be part of a password, or the at sign part of a query.
        return f"{address[:start]}***"
    _, at_sign, place = before_query.rpartition("@")
    user = "***@" if at_sign else ""
    hidden_query = "?***" if question_mark else ""
    return f"{address[:start]}{user}{place}{hidden_query}"
