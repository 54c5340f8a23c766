# Inference on the Gemini API, and Gemini CLI with an API key.
# No files, caches, batches, tuning, telemetry, or calls that issue tokens.
default: deny

parameters:
  secret: gemini

allow:
  - name: gemini inference
    host: generativelanguage.googleapis.com:443
    methods: [POST]
    paths:
      - /v1*/models/*:generateContent
      - /v1*/models/*:streamGenerateContent
      - /v1*/models/*:countTokens
      - /v1*/models/*:embedContent
      - /v1*/models/*:batchEmbedContents # answered at once, and stores nothing
      - /v1*/models/*:predict
      - /v1*/interactions
      - /v1*/interactions/*/cancel
    credential: gemini
  - name: gemini models and background interactions
    host: generativelanguage.googleapis.com:443
    methods: [GET]
    paths: ["/v1*/models", "/v1*/models/*", "/v1*/interactions/*"]
    credential: gemini
  - name: gemini live
    host: generativelanguage.googleapis.com:443
    methods: [GET]
    paths:
      - /ws/*.GenerativeService.BidiGenerateContent
      - //ws/*.GenerativeService.BidiGenerateContent # as Google's SDKs spell it
    credential: gemini

credentials:
  # Not GOOGLE_API_KEY as well: the SDKs warn if both are set.
  gemini: {secret: "${secret}", as: header, header: x-goog-api-key, env: GEMINI_API_KEY}

tests:
  - allow: POST https://generativelanguage.googleapis.com/v1beta/models/gemini-pro:streamGenerateContent
    credential: gemini
  - allow: POST https://generativelanguage.googleapis.com/v1/models/gemini-pro:countTokens
    credential: gemini
  - {allow: "GET https://generativelanguage.googleapis.com/v1beta/models", credential: gemini}
  - allow: GET https://generativelanguage.googleapis.com//ws/v1beta.GenerativeService.BidiGenerateContent
  - deny: POST https://generativelanguage.googleapis.com/upload/v1beta/files
  - deny: POST https://generativelanguage.googleapis.com/v1beta/cachedContents
  - deny: POST https://generativelanguage.googleapis.com/v1beta/models/gemini-pro:batchGenerateContent
  - deny: POST https://generativelanguage.googleapis.com/v1alpha/auth_tokens
