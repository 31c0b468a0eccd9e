//! The twins in `ui-tests/pass`, linked into this one program. Each runs to its end.

macro_rules! twins {
    ($($name:ident)*) => {
        pub const NAMES: &[&str] = &[$(stringify!($name)),*];

        $(mod $name {
            include!(concat!("../../ui-tests/pass/", stringify!($name), ".rs"));

            #[test]
            fn runs() -> Result<()> {
                main()
            }
        })*
    };
}

twins! {
    m01_update_before_backward
    m01_update_in_a_trace
    m01_update_in_a_walk
    m01_update_on_the_old_step
    m01_update_on_the_session
    m02_backward_before_forward
    m03_backward_twice
    m04_update_a_finished_step
    m04_update_twice
    m05_backward_on_evaluation
    m05_backward_on_inference
    m06_clip_before_backward
    m06_read_before_backward
    m07_change_weights_in_a_step
    m08_two_open_steps
    m09_stale_activation
    m10_no_loss
    m10_no_optimizer
    m11_gradient_of_a_tensor_with_axes
    m11_loss_with_axes
    m12_step_dropped
    m15_block_without_its_bound
    m15_sizes_without_a_tuple
    m15_wrong_rank
    m16_channels_last
    m16_last_axis_of_a_block
    m16_query_and_key_swapped
    m16_time_before_batch
    m17_axis_by_number
    m17_axis_left_out_of_permute
    m17_classes_on_a_missing_axis
    m17_missing_axis
    m17_missing_axis_in_a_norm
    m17_missing_axis_in_a_reduction
    m17_size_without_an_axis
    m18_contracting_different_axes
    m19_column_against_vector
    m21_float_labels
    m21_ids_into_a_linear_layer
    m21_images_and_labels_swapped
    m22_mixed_elements
    m23_gradient_of_integers
    m29_unbound_slot
    m30_slot_bound_twice
    m31_unknown_slot
    m32_list_for_a_single_slot
    m32_tensor_for_a_variadic_slot
    m33_integers_for_floats
    m33_wrong_axes
    m33_wrong_element_type
    m34_tensor_for_a_state
    m35_attribute_of_the_wrong_type
    m35_missing_attribute
    m36_kernel_writes_its_input
    m37_kernel_reads_its_output
    m38_backward_reads_an_unsaved_slot
    m39_backward_writes_an_output_gradient
    m39_gradient_of_a_no_grad_slot
    m40_no_backward
    m40_no_definition
    m40_no_derivative
    m41_derivative_without_a_gradient
    m41_gradient_of_an_integer_slot
    m41_no_name
    m41_no_output
    m41_no_role
    m41_two_roles
    m41_unknown_flag
    m41_with_rules_and_a_registry
    m44_data_of_the_wrong_type
    m51_tensor_list_not_used
    m51_tensor_not_used
    m52_compared_with_an_integer
    m52_f64_on_the_left
    m52_f64_on_the_right
    m52_integers_divided
    m52_integers_times_a_fraction
    m52_one_minus_a_mask
    m53_attention_without_a_batch
    m53_attention_without_heads
    m53_axis_twice
    m53_axis_twice_in_a_mask
    m53_axis_twice_in_a_reduction
    m54_after_backward
    m54_after_forward
    m54_in_a_trace
    m54_in_a_walk
}
