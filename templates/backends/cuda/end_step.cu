if (!ends_step) return;
for (int n = threadIdx.x; n < feed->output_count; n += {{ threads }}) feed->step_outputs[n] = feed->outputs_in_state[n];
for (int n = threadIdx.x; n < STEP_INPUTS; n += {{ threads }}) {
  feed->ended_step_inputs[n] = feed->step_inputs[n];
  if (feed->next_step_inputs) feed->step_inputs[n] = feed->next_step_inputs[n];
}
__syncthreads();
if (threadIdx.x > 0) return;
feed->order += BATCH;
feed->step_outputs += feed->output_count;
if (feed->next_step_inputs) feed->next_step_inputs += STEP_INPUTS;
