/* Puts the functions that run for each op side by side. Between two ops the job pushes them out of the caches and the
   TLB, so that each further page of code costs an op some tens of ns. A name that matches nothing does no harm. */
SECTIONS {
  .text.hot : {
    *(.text.*9torch_abi6kernel6kernel* .text.*9torch_abi6kernel9intercept* .text.*9torch_abi3gpu6ignore*)
    *(.text.*IValue*8location* .text.*IValue*6tensor* .text.*IValue*4dims*)
    *(.text.*7Session17caller_with_stack* .text.*6now_ns*)
    *(.text.*5forms4Form8describe* .text.*5forms6Buffer2of* .text.*5forms4push* .text.*5forms7overlap*)
    *(.text.*Recorder*8enter_op* .text.*Recorder*8place_of* .text.*3Log5write1* .text.*ShardWriter3put*)
    *(.text.*6repeat12write_number* .text.*9crc32fast*update* .text.*drop_in_place*6Record1* .text.*drop_in_place*..Record$*)
    *(.text.*4call4Call3new* .text.*3gpu14event_recorded* .text.*3gpu13event_deleted* .text.*4call16library_recorded*)
    *(.text.*4call4Call10leave_with* .text.*Recorder*11leave_op_at* .text.*State*8take_off* .text.*7Flights4find*)
    *(.text.*State*5leave1* .text.*drop_in_place*call..Call$* .text.*drop_in_place*Vec*calls..Op$*)
    *(.text.*9torch_abi4work* .text.*Recorder*10enter_wait* .text.*Recorder*12record_event* .text.*Recorder*10wait_event*)
    *(.text.*__rust_alloc .text.*__rust_dealloc .text.*__rdl_alloc .text.*__rdl_dealloc .text.*__rust_no_alloc_shim*)
  }
} INSERT BEFORE .text;
