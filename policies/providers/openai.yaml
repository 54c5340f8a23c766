# Inference on the OpenAI API, and Codex with an API key.
# No files, batches, fine-tuning, administration, telemetry, or calls that issue keys.
default: deny

parameters:
  secret: openai

allow:
  - name: openai inference
    host: api.openai.com:443
    methods: [POST]
    paths:
      - /v1/responses
      - /v1/responses/compact
      - /v1/responses/input_tokens
      - /v1/responses/*/cancel
      - /v1/chat/completions
      - /v1/completions
      - /v1/embeddings
      - /v1/moderations
      - /v1/images/*
      - /v1/audio/speech
      - /v1/audio/transcriptions
      - /v1/audio/translations
    credential: openai
  - name: openai websockets
    host: api.openai.com:443
    methods: [GET]
    paths: [/v1/responses, /v1/realtime]
    credential: openai
  - name: openai models and background responses
    host: api.openai.com:443
    methods: [GET]
    paths: [/v1/models, "/v1/models/*", "/v1/responses/*"]
    credential: openai
  # Codex sends its API key here too.
  - name: codex models
    host: chatgpt.com:443
    methods: [GET]
    paths: [/backend-api/codex/models]
    credential: openai

credentials:
  openai: {secret: "${secret}", as: bearer, env: [OPENAI_API_KEY, CODEX_API_KEY]}

tests:
  - {allow: "POST https://api.openai.com/v1/responses", credential: openai}
  - {allow: "GET https://api.openai.com/v1/responses", credential: openai}
  - {allow: "POST https://api.openai.com/v1/chat/completions", credential: openai}
  - {allow: "GET https://chatgpt.com/backend-api/codex/models", credential: openai}
  - deny: GET https://api.openai.com/v1/chat/completions # lists the stored ones
  - deny: POST https://api.openai.com/v1/files
  - deny: POST https://api.openai.com/v1/batches
  - deny: POST https://api.openai.com/v1/realtime/client_secrets
  - deny: POST https://api.openai.com/v1/organization/admin_api_keys
  - deny: POST https://chatgpt.com/backend-api/codex/responses
