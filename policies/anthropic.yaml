# yaml-language-server: $schema=policy.schema.json
# The Anthropic API.
default: deny

allow:
  - api.anthropic.com:443

tests:
  - allow: POST https://api.anthropic.com/v1/messages
  - deny: http://api.anthropic.com/v1/models
  - deny: https://example.com/
