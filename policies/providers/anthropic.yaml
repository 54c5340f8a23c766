# Inference on the Anthropic API, and what Claude Code asks for as it starts.
# No files, batches, administration or telemetry.
default: deny

parameters:
  secret: anthropic

allow:
  - name: anthropic inference
    host: api.anthropic.com:443
    methods: [POST]
    paths: [/v1/messages, /v1/messages/count_tokens]
    credential: anthropic
  - name: anthropic models
    host: api.anthropic.com:443
    methods: [GET]
    paths: [/v1/models, "/v1/models/*"]
    credential: anthropic
  - name: claude code settings
    host: api.anthropic.com:443
    methods: [GET]
    paths:
      - /api/claude_cli/bootstrap
      - /api/claude_code/organizations/metrics_enabled
      - /api/claude_code/policy_limits
      - /api/claude_code/settings
      - /api/claude_code_penguin_mode
    credential: anthropic
  - name: claude code feature flags
    host: api.anthropic.com:443
    methods: [POST]
    paths: ["/api/eval/*"]
    credential: anthropic
  - name: claude code checks
    host: api.anthropic.com:443
    methods: [GET, HEAD]
    paths: [/api/hello, /api/directory/server-urls, /api/web/domain_info]
  - name: claude code first start
    host: platform.claude.com:443
    methods: [GET, HEAD]
    paths: [/v1/oauth/hello]

credentials:
  anthropic: {secret: "${secret}", as: header, header: x-api-key, env: ANTHROPIC_API_KEY}

tests:
  - {allow: "POST https://api.anthropic.com/v1/messages", credential: anthropic}
  - {allow: "POST https://api.anthropic.com/v1/messages/count_tokens", credential: anthropic}
  - {allow: "GET https://api.anthropic.com/api/claude_code/settings", credential: anthropic}
  - {allow: "HEAD https://api.anthropic.com/api/hello", credential: null}
  - {allow: "GET https://platform.claude.com/v1/oauth/hello", credential: null}
  - deny: POST https://api.anthropic.com/v1/files
  - deny: GET https://api.anthropic.com/v1/messages/batches
  - deny: GET https://api.anthropic.com/v1/organizations/api_keys
  - deny: POST https://api.anthropic.com/api/event_logging/v2/batch
  - deny: POST https://platform.claude.com/v1/oauth/token
