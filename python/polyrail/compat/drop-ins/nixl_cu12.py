"""One of the names under which clients look for NIXL."""

from _polyrail_drop_ins import alias_nixl

alias_nixl(__name__)
