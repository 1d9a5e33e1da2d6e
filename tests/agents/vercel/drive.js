import { createOpenAI } from "@ai-sdk/openai";
import { ToolLoopAgent, stepCountIs, tool } from "ai";
import { z } from "zod";

const agent = new ToolLoopAgent({
  model: createOpenAI({ baseURL: process.argv[3] })("gpt-4.1"),
  stopWhen: stepCountIs(50),
  tools: {
    check_status: tool({
      description: "Return the status of a job.",
      inputSchema: z.object({ job_id: z.string() }),
      execute: async ({ job_id }) => `job ${job_id} is still pending`,
    }),
  },
});
const result = await agent.generate({ prompt: "Tell me when the jobs are done." }).then(
  ({ text }) => ({ output: text }),
  (error) => ({ error: error.message }),
);
console.log(`\nRESULT ${JSON.stringify(result)}`);
