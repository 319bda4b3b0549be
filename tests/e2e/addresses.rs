//! A published address stays, and a lost one comes back.
//!
//! Each scenario runs against the stand-in, and by name against the real MetalLB, which keeps the
//! stand-in honest.

mod edits;
mod random;
mod recovery;
mod rules;
mod scene;
mod site;
mod takeover;
mod tenants;
mod unknown;

/// Makes two tests of each scenario.
macro_rules! against_both {
    ($($module:ident::$scenario:ident,)*) => {
        mod stand_in {
            $(#[tokio::test]
            async fn $scenario() {
                super::$module::$scenario(super::site::Site::stand_in()).await;
            })*
        }

        mod real {
            $(#[tokio::test]
            #[ignore = "needs root and INFRALB_TEST_REAL"]
            async fn $scenario() {
                super::$module::$scenario(super::site::Site::real()).await;
            })*
        }
    };
}

against_both! {
    edits::the_provider_takes_an_address_away_for_each_edit_that_is_guarded_against,
    edits::a_new_policy_moves_no_cluster_and_holds_for_new_ones,
    edits::an_annotation_that_selects_another_address_is_refused,
    edits::a_label_that_the_pool_needs_cannot_change,
    edits::an_edit_that_keeps_the_address_goes_through,
    edits::an_address_behind_an_advertised_host_is_kept,
    edits::an_address_behind_the_users_own_name_is_kept,
    edits::a_second_family_is_gained_where_the_pool_has_one,
    edits::a_second_family_that_the_pool_lacks_costs_no_address,
    edits::dual_stack_cannot_be_required_while_one_address_is_held,
    takeover::a_take_over_under_a_policy_keeps_the_address,
    takeover::a_take_over_with_an_edited_template_is_refused,
    recovery::a_lost_address_that_is_free_comes_back,
    recovery::a_restored_address_survives_a_second_family,
    recovery::a_lost_address_comes_back_once_its_holder_is_gone,
    recovery::a_holder_out_of_sight_is_not_named_and_costs_no_address,
    recovery::two_clusters_that_hold_each_others_address_get_their_own_back,
    tenants::a_new_policy_moves_no_tenant_service,
    tenants::a_deleted_infra_service_returns_on_its_address,
    tenants::a_tenant_is_warned_when_its_address_has_been_taken,
    tenants::a_tenant_may_ask_for_another_address,
    rules::two_tenants_get_two_pools_and_a_reserved_address_survives_a_restore,
    random::random_edits_policies_and_take_overs_move_no_address,
}
