# yaml-language-server: $schema=policy.schema.json
# The OpenAI API and Codex. Anyone can have an account there, so this is also a way to send
# data out. The `openai` provider admits only your key, and keeps it outside.
default: deny

allow:
  - api.openai.com:443
  - chatgpt.com:443 # Codex's list of models, and its inference under a ChatGPT plan
  - auth.openai.com:443 # signing in to that plan

tests:
  - allow: POST https://api.openai.com/v1/responses
  - allow: GET https://api.openai.com/v1/responses # Codex's WebSocket
  - allow: GET https://chatgpt.com/backend-api/codex/models
  - allow: POST https://chatgpt.com/backend-api/codex/responses
  - allow: POST https://auth.openai.com/oauth/token
  - deny: POST https://ab.chatgpt.com/otlp/v1/metrics
  - deny: http://api.openai.com/v1/models
  - deny: https://example.com/
