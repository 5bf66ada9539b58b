// Starts Swagger UI on this API's OpenAPI document.

// Swagger UI shows an answer once it has ended, and a stream never ends.
const noTryingStreams = () => ({
  statePlugins: {
    spec: {
      wrapSelectors: {
        allowTryItOutFor: (allowed) => (state, path, method) =>
          path !== "/v1/stream" && allowed(path, method),
      },
    },
  },
});

SwaggerUIBundle({
  dom_id: "#viewer",
  url: new URL("openapi.json", location.href).href,
  deepLinking: true,
  plugins: [noTryingStreams],
  validatorUrl: null,
});
