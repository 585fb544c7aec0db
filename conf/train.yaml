defaults:
  - dinotrain_schema
  - model: vit_s
  - data: folder
  - cluster: h100
  - recipe@_global_: ???  # so that a user's recipe needs no `@package` line
  - _self_
