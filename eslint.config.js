// Run with: npm install --no-package-lock && npm run lint
import { join } from "node:path";
import js from "@eslint/js";
import { defineConfig, includeIgnoreFile } from "eslint/config";
import globals from "globals";

export default defineConfig([
  includeIgnoreFile(join(import.meta.dirname, ".gitignore")),
  js.configs.recommended,
  {
    rules: {
      eqeqeq: ["error", "always", { null: "ignore" }],
      "no-shadow": "error",
      "no-var": "error",
      "prefer-const": "error",
    },
  },
  {
    // The operator page and the reports. plotly.min.js and assets/charts.js each define one global.
    files: ["softsense/**/*.js"],
    languageOptions: { globals: { ...globals.browser, Charts: "readonly", Plotly: "readonly" } },
  },
  {
    // Reports inline these as classic scripts.
    files: ["softsense/assets/*.js", "softsense/reports/templates/*.js"],
    languageOptions: { sourceType: "script" },
    rules: { "no-implicit-globals": ["error", { lexicalBindings: true }] },
  },
  {
    files: ["*.js", "tests/**/*.js"],
    languageOptions: { globals: globals.nodeBuiltin },
  },
]);
