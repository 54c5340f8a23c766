# yaml-language-server: $schema=../policy.schema.json
# What every project of a team needs. data-pipeline.yaml includes it.
allow:
  - docs.example.com # a bare name: TLS and HTTP on TCP 80 and 443
  - "*.cdn.example.com" # any depth, never cdn.example.com itself; the quotes are needed
  - udp://time.example.com:123

deny:
  - uploads.cdn.example.com # a bare deny: every port and protocol, and the lookup

tests:
  - allow: https://docs.example.com/
  - allow: https://img.eu.cdn.example.com/logo.png
  - allow: udp://time.example.com:123
  - deny: https://cdn.example.com/
  - deny: https://uploads.cdn.example.com/
  - deny: docs.example.com:22
