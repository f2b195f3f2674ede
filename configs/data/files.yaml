# Makes data.path compulsory, so that a long job cannot start on the sample text by mistake.
defaults:
  - stdlib
  - _self_

path: ???
