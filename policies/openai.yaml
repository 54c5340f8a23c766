# yaml-language-server: $schema=policy.schema.json
# The OpenAI API. To keep the key outside the sandbox, see examples/coding-agent.yaml.
default: deny

allow:
  - api.openai.com:443

tests:
  - allow: POST https://api.openai.com/v1/responses
  - deny: http://api.openai.com/v1/models
  - deny: https://example.com/
