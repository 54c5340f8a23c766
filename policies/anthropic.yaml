# yaml-language-server: $schema=policy.schema.json
# The Anthropic API and Claude Code. Anyone can have an account there, so this is also a way
# to send data out. The `anthropic` provider admits only your key, and keeps it outside.
default: deny

allow:
  - api.anthropic.com:443
  - platform.claude.com:443 # Claude Code's check at start-up, and its sign-in
  - downloads.claude.ai:443 # its updates and plugins

tests:
  - allow: POST https://api.anthropic.com/v1/messages
  - allow: GET https://api.anthropic.com/api/hello
  - allow: GET https://platform.claude.com/v1/oauth/hello
  - allow: POST https://platform.claude.com/v1/oauth/token
  - deny: http://api.anthropic.com/v1/models
  - deny: https://example.com/
