defaults:
  - dinotrain_schema
  - model: vit_s
  - data: folder
  - recipe: ???
  - _self_
