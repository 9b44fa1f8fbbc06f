/* Puts the functions that run for each untimed op side by side. Between two ops the job pushes them out of the TLB, so
   that each further page of code costs an op some tens of ns. A name that matches nothing does no harm. */
SECTIONS {
  .text.hot : {
    *(.text.*9torch_abi6kernel6kernel* .text.*9torch_abi6kernel9intercept* .text.*6IValue4hash*)
    *(.text.*7Session17caller_with_stack* .text.*5shard6now_ns* .text.*7Numbers4push1* .text.*7Segment6commit*)
    *(.text.*9crc32fast*update_4* .text.*9crc32fast*9calculate* .text.*calls*State*5leave1* .text.*State*8take_off*)
    *(.text.*3gpu6ignore* .text.*3gpu14event_recorded* .text.*3gpu13event_deleted*)
  }
} INSERT BEFORE .text;
