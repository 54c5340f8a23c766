# yaml-language-server: $schema=policy.schema.json
# No network, not even DNS.
default: deny

tests:
  - deny: example.com
  - deny: https://example.com/
  - deny: udp://203.0.113.53:53
