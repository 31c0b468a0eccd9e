//! Programs that every rank of a job runs, and that check themselves against a single process.

mod agreement;
pub mod models;
mod random;
mod runs;
mod steps;
mod strategies;
mod traced;

pub use agreement::*;
pub use random::*;
pub use runs::*;
pub use steps::*;
pub use strategies::*;
pub use traced::*;

/// Gives the names of all scenarios to a macro.
macro_rules! each {
    ($apply:ident) => {
        $apply! {
            data_parallel_steps_match_one_process
            micro_batches_differ_from_rank_to_rank
            any_function_of_sums_and_means_matches_one_process
            an_update_that_overflows_on_one_rank_is_discarded_on_all
            a_sharded_optimizer_matches_one_process
            synchronised_batch_norm_matches_one_process
            tensor_parallel_steps_match_one_process
            each_parallel_operator_matches_one_process
            a_split_model_refuses_other_data_and_an_optimizer_that_needs_whole_weights
            tensor_and_data_parallelism_combine
            a_bad_batch_on_one_rank_is_skipped_on_all
            weights_start_equal_and_masks_do_not
            different_programs_are_refused_at_the_start
            the_trainer_matches_one_process_and_stops_together
            a_checkpoint_resumes_with_another_strategy
            ranks_that_trace_different_graphs_match_one_process
            a_traced_loss_is_pooled_over_ranks_and_a_read_spoils_no_backward
            traced_ranks_agree_on_first_values_states_and_failures
            a_traced_run_resumes_on_other_ranks
            sharded_weights_match_one_process
            a_pipeline_matches_one_process
            a_pipeline_gives_outputs_accumulates_and_skips_a_bad_batch
            an_unchanged_model_is_split_layer_by_layer
            a_wrong_strategy_is_refused_on_all_ranks
            a_model_of_three_times_a_ranks_memory_trains_within_its_prediction
            the_search_finds_a_strategy_that_matches_one_process
            random_strategies_on_random_graphs_match_one_process
            a_checkpoint_in_pieces_is_whole_or_refused
            the_link_is_measured_alike_on_all_ranks
        }
    };
}

pub(crate) use each;
