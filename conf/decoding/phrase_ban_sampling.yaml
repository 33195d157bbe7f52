defaults:
  - phrase_ban
  - sampling@base
  - _self_
