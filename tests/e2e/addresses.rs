//! A published address stays, and a lost one comes back.
//!
//! Each scenario runs against the stand-in, and by name against the real MetalLB, which keeps the
//! stand-in honest.

mod annotations;
mod any_spec;
mod edits;
mod random;
mod recovery;
mod remade;
mod rules;
mod scene;
mod sharing;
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
    edits::unguarded_edits_lose_the_address,
    edits::a_new_policy_moves_no_cluster,
    edits::a_moving_annotation_is_refused,
    edits::a_pools_label_cannot_change,
    edits::a_harmless_edit_goes_through,
    edits::a_second_family_is_gained,
    edits::a_missing_family_costs_no_address,
    edits::requiring_dual_stack_late_is_refused,
    takeover::a_policy_spares_a_take_over,
    takeover::an_edited_template_stops_a_take_over,
    recovery::a_lost_address_comes_back_to_stay,
    recovery::an_address_returns_when_its_holder_goes,
    recovery::an_unseen_holder_costs_no_address,
    recovery::swapped_addresses_are_swapped_back,
    tenants::a_new_policy_moves_no_tenant_service,
    tenants::a_tenants_address_survives_deletion,
    tenants::a_tenant_is_warned_of_a_taken_address,
    tenants::a_tenant_may_ask_for_another_address,
    rules::each_tenant_gets_its_own_pool,
    remade::a_refusal_outlives_the_service,
    remade::manual_source_ranges_come_back,
    remade::the_ip_behind_a_name_comes_back,
    sharing::ending_the_sharing_is_refused,
    sharing::a_sharing_partner_is_no_rival,
    sharing::local_policy_shares_only_with_same_pods,
    tenants::a_private_request_is_never_exposed,
    any_spec::random_specs_keep_the_endpoint,
    random::random_edits_move_no_address,
}
