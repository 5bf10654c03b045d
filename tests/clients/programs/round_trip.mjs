// The same round trip through the Vercel AI SDK. It runs in the folder that holds its packages.
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { MODEL, QUESTION, RESULT, PROVIDER } = process.env;
const weather = tool({
  description: "The weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => ({ Paris: RESULT })[city],
});
const { textStream } = streamText({
  model: { openai, anthropic }[PROVIDER](MODEL),
  prompt: QUESTION,
  tools: { weather },
  maxOutputTokens: 100,
  stopWhen: stepCountIs(2),
});
const pieces = [];
for await (const piece of textStream) pieces.push(piece);
console.log(JSON.stringify(pieces));
